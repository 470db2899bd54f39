"""The pages. Each function here gathers what its template shows."""
