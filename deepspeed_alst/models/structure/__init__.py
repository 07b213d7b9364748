"""Finds a model's parts by their structure, and looks up its family in the table of verified ones."""
