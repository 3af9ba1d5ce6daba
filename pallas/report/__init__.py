"""Reports as text, JSON and HTML.

A tool fills the records of its report, such as `check_report.Report`, and one module renders each
form. `terminal`, `markup` and `words` serve every report.
"""
