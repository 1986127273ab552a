"""Import from and export to other tools' formats."""

from postgame.convert.exporting import export_run
from postgame.convert.importing import import_run

__all__ = ["export_run", "import_run"]
