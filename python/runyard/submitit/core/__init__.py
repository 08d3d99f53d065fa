"""Scripts name submitit's errors by this module."""

from . import utils as utils
