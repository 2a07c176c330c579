"""The operators that have a schedule of their own."""

from ortgrad.kernels.attention import Attention, AttentionGrad
from ortgrad.kernels.cell_grads import GruGrad, LstmGrad, RnnGrad
from ortgrad.kernels.cells import Gru, Lstm, Rnn
from ortgrad.kernels.conv.schedules import Conv, MaxPool, MaxPoolGrad, WeightGrad
from ortgrad.kernels.ctc import Ctc
from ortgrad.kernels.embeddings import AddRows
from ortgrad.kernels.fourier import Fourier
from ortgrad.kernels.grid_sample import ReadTaps, SlideTaps, SpreadTaps
from ortgrad.kernels.grouped_products import GroupedProduct
from ortgrad.kernels.heads import LinearCrossEntropy
from ortgrad.kernels.members import Schedule
from ortgrad.kernels.pairs import Interleave
from ortgrad.kernels.products import Product
from ortgrad.kernels.scans import LinearScan
from ortgrad.kernels.triangles import Cholesky, SolveTriangular
from ortgrad.kernels.updates import Update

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
