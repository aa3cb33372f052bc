"""Runs a Lakefeed project every hour from Airflow 3.

The task fails on any status but 0, so later tasks never read a table that a check holds.
A retry is safe: each run goes on from the last snapshot.
"""

from datetime import UTC, datetime

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import DAG

# A lake has one writer, so runs must not overlap.
with DAG("lakefeed", schedule="@hourly", start_date=datetime(2026, 1, 1, tzinfo=UTC), max_active_runs=1):
    BashOperator(task_id="run_once", bash_command="lakefeed -C /srv/lakefeed run --once", retries=2)
