"""Everything that names a mesh axis: window plans, halos, all-to-all, uneven gathers and data feeding."""

from jaxvae.parallel._shard import shard, unsplit
from jaxvae.parallel._window import Window, WindowPlan, plan_window

__all__ = ["Window", "WindowPlan", "plan_window", "shard", "unsplit"]
