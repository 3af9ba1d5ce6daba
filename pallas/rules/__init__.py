"""The lowering rules. Importing a module here enters its rules in `lowering.RULES`."""

from smalti.pallas.rules import control as control
from smalti.pallas.rules import dot as dot
from smalti.pallas.rules import elementwise as elementwise
from smalti.pallas.rules import memory as memory
from smalti.pallas.rules import reductions as reductions
from smalti.pallas.rules import shapes as shapes
