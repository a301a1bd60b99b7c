"""The one argument of a CPU kernel is the address of a job: an array of int64 words, most of them addresses."""

# The next task that no thread has taken, in a cache line of its own.
_TICKET = ("ticket", *(f"padding{word}" for word in range(7)))


def _numbered(*names: str) -> dict[str, int]:
    return {name: at for at, name in enumerate(names)}


# These are followed by a word for each tensor: how many of its tasks are done.
JOB = _numbered(
    *_TICKET,
    "first",  # the first and last operation to run
    "last",
    "tasks",
    "task_count",
    "tensors",
    "records",  # FIELDS for each tensor
    "addresses",  # every tensor's first operand, then every tensor's second, and so on
    "numbers",  # the shared ones, then each group's
    "work",  # each tensor's `own` values
    "grouping",
)
# A task is a run of operations on one chunk of a tensor. It waits until `after` of that tensor's tasks are done.
TASK = _numbered("tensor", "after", "first", "last", "chunk", "chunks", "partials", "first_bucket")
# The job of the kernel that links equal sparse ids: see grouping.py.
GROUPING = _numbered(
    *_TICKET,
    "tensors",
    "buckets",
    "requests",
    "is_far",
    "bounds",
    "counts",
    "ids",
    "positions",
    "scales",
    "links",
    "heads",
    "slots",
)

# Stage s has the operations 3s + each of these. The last adds up the sums of the sweep's chunks.
PROLOGUE, SWEEP, FINISH = range(3)
OPERATIONS = 3
# Added to a job's address, it makes the kernel only say whether a count is full.
AUDIT = 1
# A tensor up to this size is one task, which is not listed if its program allows.
SMALLEST_CHUNK = 32768
