# For type checkers. At run time, namespace.py makes this torch's own module.
from torch.optim.lr_scheduler import *  # noqa: F403
