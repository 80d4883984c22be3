"""From a log of a build or a run to its verdict and cause.

`explain_stream` and `explain_text` in explanation.py are the way in, and `cause_of_failure` in
failure_cause.py for a failure that a command saw for itself.
The patterns and the fixes are in the TOML files.
"""
