"""The Amazon Bedrock Converse protocol."""
