"""Opening slides, finding their tissue and reading tiles at a physical scale."""
