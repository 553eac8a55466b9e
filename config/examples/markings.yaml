# yaml-language-server: $schema=../schemas/markings.schema.json
version: 1

markings:
  confidential: {roles: [HR], approvers: [STEWARD], tables: [hr.reviews]}
