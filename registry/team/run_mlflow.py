"""The team's MLflow server, as compose.yaml and loopback.py both start it.

PostgreSQL and S3 are named by their own environment variables, so no password is in an address or on a command line.
"""

import os
import sys
from pathlib import Path

import boto3
from botocore.config import Config

BUCKET = "mlflow"

if __name__ == "__main__":
    s3 = boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": 15}))
    if BUCKET not in [bucket["Name"] for bucket in s3.list_buckets().get("Buckets", [])]:
        s3.create_bucket(Bucket=BUCKET)
    os.environ |= {
        "MLFLOW_AUTH_CONFIG_PATH": str(Path(__file__).absolute().with_name("auth.ini")),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    }
    stores = ["--backend-store-uri", "postgresql:///mlflow", "--artifacts-destination", f"s3://{BUCKET}"]
    command = [sys.executable, "-m", "mlflow", "server", "--app-name", "basic-auth", *stores, *sys.argv[1:]]
    os.execv(sys.executable, command)
