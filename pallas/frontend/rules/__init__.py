"""The lowering rules. Importing a module here enters its rules in `lowering.RULES`."""

from smalti.pallas.frontend.rules import callbacks as callbacks
from smalti.pallas.frontend.rules import complex_numbers as complex_numbers
from smalti.pallas.frontend.rules import control as control
from smalti.pallas.frontend.rules import debugging as debugging
from smalti.pallas.frontend.rules import decomposed as decomposed
from smalti.pallas.frontend.rules import dot as dot
from smalti.pallas.frontend.rules import elementwise as elementwise
from smalti.pallas.frontend.rules import folds as folds
from smalti.pallas.frontend.rules import indexing as indexing
from smalti.pallas.frontend.rules import interpreted as interpreted
from smalti.pallas.frontend.rules import linalg as linalg
from smalti.pallas.frontend.rules import memory as memory
from smalti.pallas.frontend.rules import packing as packing
from smalti.pallas.frontend.rules import random as random
from smalti.pallas.frontend.rules import reductions as reductions
from smalti.pallas.frontend.rules import semaphores as semaphores
from smalti.pallas.frontend.rules import shapes as shapes
from smalti.pallas.frontend.rules import sorting as sorting
from smalti.pallas.frontend.rules import state as state
from smalti.pallas.frontend.rules import windows as windows
