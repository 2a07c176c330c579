"""The operators that have a schedule of their own."""

from ortgrad.kernels.attention import Attention, AttentionGrad
from ortgrad.kernels.embeddings import AddRows
from ortgrad.kernels.members import Schedule
from ortgrad.kernels.products import Product
from ortgrad.kernels.updates import Update

SCHEDULES: dict[str, type[Schedule]] = {
    "Attend": Attention,
    "AttendGrad": AttentionGrad,
    "Gemm": Product,
    "MatMul": Product,
    "Spread": AddRows,
    "Update": Update,
}
