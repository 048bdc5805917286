"""The torch.compile back end. Importing these modules fills the table of operators."""

from . import attention, backward, dropout, elementwise, indexing, layers, reductions, views, windows  # noqa: F401
