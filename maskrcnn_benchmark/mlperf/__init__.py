"""MLPerf: the result of several runs, the system description and the reference's flags."""
