"""What everything rests on: errors, options, versions, devices, and running compiled code."""
