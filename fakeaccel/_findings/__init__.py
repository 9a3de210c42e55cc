"""The one path of whatever a check finds: a record, a policy that judges it, and a run that gathers it."""
