"""The services of a workspace on AWS: SQS, DynamoDB and S3."""
