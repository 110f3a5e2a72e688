"""Prints the usual calls as a workload file."""

import json

from tuner.usual_calls import usual_calls

for entry in usual_calls():
    print(json.dumps(entry.to_json()))
