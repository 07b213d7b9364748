"""Finding a model's parts by their structure, and looking up its family in the table of verified ones."""
