"""Importing this has botocore read its description of S3, which each forked process would otherwise do again."""

from ckptd_service.stores import s3

s3.new_session().create_client("s3", aws_access_key_id="made-up", aws_secret_access_key="made-up").close()
