"""The CloudFormation template of a workspace."""
