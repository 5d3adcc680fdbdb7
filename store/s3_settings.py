"""One endpoint and one region for Lance and pyarrow, which would each look for their own.

Credentials are left to each library's AWS chain, which renews those that expire.
"""

import os
from functools import cache
from typing import Any

from pyarrow import fs

from eigenslide.store.errors import InputError

_PROFILE_VARIABLES = ("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "HOME")


def stated() -> dict[str, str]:
    """The endpoint and region that the AWS variables give, or else the AWS profile."""
    profile = _profile(*map(os.environ.get, _PROFILE_VARIABLES))
    # Without keys the metadata service may hold an instance role; with them it has nothing to add.
    if os.environ.get("AWS_ACCESS_KEY_ID") or "aws_access_key_id" in profile:
        os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
    found = {
        "endpoint": _first("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        or profile.get("endpoint_url"),
        "region": _first("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region"),
    }
    return {name: value for name, value in found.items() if value}


def options_for(bucket: str) -> dict[str, str]:
    options = stated()
    if "endpoint" in options:
        return {"allow_http": "true", "region": "us-east-1", **options}
    return options or {"region": _region_of(bucket)}


def _first(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


@cache
def _profile(*_variables: str | None) -> dict[str, Any]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    try:
        return dict(Session().get_scoped_config())
    except BotoCoreError as error:
        raise InputError(f"can't use the AWS profile ({error}); check AWS_PROFILE") from None


@cache
def _region_of(bucket: str) -> str:
    return str(fs.resolve_s3_region(bucket))
