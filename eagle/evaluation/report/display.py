"""Re-export the functions and constants with which the commands print a run's summary."""

from eagle.evaluation.report.difference_tables import differences_table
from eagle.evaluation.report.formatting import FEW_QUESTIONS, bounded, number, rates
from eagle.evaluation.report.names import marked, run_names, scorer_names
from eagle.evaluation.report.summary_tables import levels_table, tables
from eagle.evaluation.report.table import ACCURACY_COLUMNS, Table, count_column, table_of

__all__ = [
    "ACCURACY_COLUMNS",
    "FEW_QUESTIONS",
    "Table",
    "bounded",
    "count_column",
    "differences_table",
    "levels_table",
    "marked",
    "number",
    "rates",
    "run_names",
    "scorer_names",
    "table_of",
    "tables",
]
