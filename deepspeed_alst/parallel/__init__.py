"""Process groups, collectives and rank arithmetic."""
