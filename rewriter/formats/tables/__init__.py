"""Tables in: CSV, Parquet and data frames, as typed columns."""
