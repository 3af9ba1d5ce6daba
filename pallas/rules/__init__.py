"""The lowering rules. Importing a module here enters its rules in `lowering.RULES`."""

from smalti.pallas.rules import complex_numbers as complex_numbers
from smalti.pallas.rules import control as control
from smalti.pallas.rules import debugging as debugging
from smalti.pallas.rules import decomposed as decomposed
from smalti.pallas.rules import dot as dot
from smalti.pallas.rules import elementwise as elementwise
from smalti.pallas.rules import folds as folds
from smalti.pallas.rules import indexing as indexing
from smalti.pallas.rules import linalg as linalg
from smalti.pallas.rules import memory as memory
from smalti.pallas.rules import packing as packing
from smalti.pallas.rules import random as random
from smalti.pallas.rules import reductions as reductions
from smalti.pallas.rules import semaphores as semaphores
from smalti.pallas.rules import shapes as shapes
from smalti.pallas.rules import sorting as sorting
from smalti.pallas.rules import state as state
from smalti.pallas.rules import triton as triton
from smalti.pallas.rules import windows as windows
from smalti.pallas.tpu import cores as cores
from smalti.pallas.tpu import dma as dma
from smalti.pallas.tpu import mxu as mxu
from smalti.pallas.tpu import pipeline as pipeline
