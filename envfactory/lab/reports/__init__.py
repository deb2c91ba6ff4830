"""From the jobs of a sweep or a multirun to a ranking, a table and a page."""
