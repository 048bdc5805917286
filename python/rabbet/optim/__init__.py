"""Optimisers, schedules, clipping and checkpoints."""

from ._checkpoints import load as load
from ._checkpoints import save as save
from ._clipping import clip_by_norm as clip_by_norm
from ._clipping import clip_by_value as clip_by_value
from ._clipping import global_norm as global_norm
from ._optimizers import SGD as SGD
from ._optimizers import AdaGrad as AdaGrad
from ._optimizers import Adam as Adam
from ._optimizers import AdamW as AdamW
from ._optimizers import Optimizer as Optimizer
from ._optimizers import RMSProp as RMSProp
from ._schedules import Cosine as Cosine
from ._schedules import Exponential as Exponential
from ._schedules import Linear as Linear
from ._schedules import Schedule as Schedule
from ._schedules import Step as Step
from ._schedules import WarmUp as WarmUp
