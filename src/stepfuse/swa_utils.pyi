# For type checkers. At run time, namespace.py makes this torch's own module.
from torch.optim.swa_utils import *  # noqa: F403
