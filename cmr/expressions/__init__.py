"""The one package that looks inside a Polars expression.

It reads the serialised form, which Polars does not promise to keep. So `pyproject.toml` allows only
the versions that `tests/plan/test_expressions.py` has passed on. A form that is not known here is
never moved, dropped or taken apart.
"""
