"""Running a computation across real sites: what each party runs, what travels, and what a site allows."""
