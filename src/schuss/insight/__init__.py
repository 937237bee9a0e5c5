"""The module paths under which pickles of releases 1 to 3 name `schuss.diagnostics`."""

import sys

from schuss.diagnostics import plot, range_test

sys.modules.update({"schuss.insight.plot": plot, "schuss.insight.range_test": range_test})
