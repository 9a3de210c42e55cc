"""What a run has found, as text, JSON, SARIF and HTML."""
