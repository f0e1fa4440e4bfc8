"""From a record to ids and a loss mask: shapes, then a template, then spans, then tokens."""
