"""Text in CSV files that people open in a spreadsheet."""


def escape_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would otherwise evaluate as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@")) else cell
