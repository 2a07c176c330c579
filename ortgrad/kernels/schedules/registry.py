"""The operators that have a schedule of their own."""

from ortgrad.kernels.fuser.group_members import Schedule
from ortgrad.kernels.schedules.attention import Attention, AttentionGrad
from ortgrad.kernels.schedules.complex_pairs import Interleave
from ortgrad.kernels.schedules.conv.operators import Conv, MaxPool, MaxPoolGrad, WeightGrad
from ortgrad.kernels.schedules.ctc import Ctc
from ortgrad.kernels.schedules.fourier import Fourier
from ortgrad.kernels.schedules.grid_sample import ReadTaps, SlideTaps, SpreadTaps
from ortgrad.kernels.schedules.linear_cross_entropy import LinearCrossEntropy
from ortgrad.kernels.schedules.matmul.gemm import Product
from ortgrad.kernels.schedules.matmul.grouped_products import GroupedProduct
from ortgrad.kernels.schedules.optimizer_update import Update
from ortgrad.kernels.schedules.recurrent.backward import GruGrad, LstmGrad, RnnGrad
from ortgrad.kernels.schedules.recurrent.forward import Gru, Lstm, Rnn
from ortgrad.kernels.schedules.row_scatter import AddRows
from ortgrad.kernels.schedules.scans import LinearScan
from ortgrad.kernels.schedules.triangular import Cholesky, SolveTriangular

SCHEDULES: dict[str, type[Schedule]] = {
    "Attend": Attention,
    "AttendGrad": AttentionGrad,
    "ChannelsLastConv": Conv,
    "ChannelsLastMaxPool": MaxPool,
    "ChannelsLastMaxPoolGrad": MaxPoolGrad,
    "ChannelsLastWeightGrad": WeightGrad,
    "Ctc": Ctc,
    "Fourier": Fourier,
    "Cholesky": Cholesky,
    "Gemm": Product,
    "GemmOnRows": Product,
    "GroupedOuter": GroupedProduct,
    "GroupedProduct": GroupedProduct,
    "LinearCrossEntropy": LinearCrossEntropy,
    "LinearScan": LinearScan,
    "GruSteps": Gru,
    "GruStepsGrad": GruGrad,
    "LstmSteps": Lstm,
    "LstmStepsGrad": LstmGrad,
    "MatMul": Product,
    "Pair": Interleave,
    "ReadTaps": ReadTaps,
    "RealFourier": Fourier,
    "RealFourierAdjoint": Fourier,
    "RnnSteps": Rnn,
    "RnnStepsGrad": RnnGrad,
    "ScatterElements": AddRows,
    "SlideTaps": SlideTaps,
    "SolveTriangular": SolveTriangular,
    "Spread": AddRows,
    "SpreadTaps": SpreadTaps,
    "Update": Update,
}
