"""Times cmr beside PySpark, Dask, Ray Data and Daft, on the same cores and the same inputs."""
