"""`torch.compile(module, backend="rabbet")`, which finds `backend` through its entry point. See docs/torch.md."""

from ._torch.backend import backend as backend
from ._torch.report import Fallback as Fallback
from ._torch.report import Report as Report
from ._torch.report import explain as explain
