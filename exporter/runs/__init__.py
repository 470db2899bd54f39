"""The life of runs and steps: growing, settling, rewrites and resumes. No dump is opened here."""
