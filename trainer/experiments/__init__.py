"""Many runs: sweeps, tuning and reports, on this machine or on a cluster."""
