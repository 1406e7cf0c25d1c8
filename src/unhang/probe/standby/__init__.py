"""`--standby` in the job: learns what a process imports, and holds its successor until needed."""
