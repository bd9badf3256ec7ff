"""MLPerf: a run's timing and log, the result, the system description and the reference's flags."""
