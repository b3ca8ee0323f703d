"""What django-oauth-toolkit asks of us as it issues codes and tokens: each must belong to a usable sign-in."""

import secrets
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db import transaction
from django.utils import timezone
from oauth2_provider.models import RefreshToken
from oauth2_provider.oauth2_validators import OAuth2Validator
from oauthlib.oauth2 import InvalidGrantError

from tooling.accounts import credentials, oauth_clients, sign_ins
from tooling.core.jsontext import Json
from tooling.models import Credential
from tooling.models.sign_in import ClientRegistration, SignIn

# Two windows of one client may refresh at the same time. The later is refused, but the sign-in is not ended.
REUSE_TOLERATED_FOR = timedelta(minutes=1)

_sign_ins = SignIn.objects.select_related("credential__person")


def new_access_token(request: Any) -> str:
    return credentials.ACCESS_TOKEN_PREFIX + secrets.token_urlsafe(32)


def new_refresh_token(request: Any) -> str:
    return "tcr_" + secrets.token_urlsafe(32)


def client_name(client: Any) -> str:
    return client.name or "An unnamed client"


class Validator(OAuth2Validator):  # type: ignore[misc]
    """The toolkit's validator. In each method, `request` is oauthlib's and not Django's."""

    def validate_client_id(self, client_id: str, request: Any, *args: Any, **kwargs: Any) -> bool:
        # The toolkit reads the allow-list only before a fetch, so it would go on using a stored copy.
        return oauth_clients.is_allowed(client_id) and super().validate_client_id(client_id, request)

    def authenticate_client_id(self, client_id: str, request: Any, *args: Any, **kwargs: Any) -> bool:
        return oauth_clients.is_allowed(client_id) and super().authenticate_client_id(client_id, request)

    def validate_scopes(self, client_id: str, scopes: Any, client: Any, request: Any, *args: Any) -> bool:
        """Grant the one scope that there is. Clients ask for others, such as offline_access, out of habit."""
        request.scopes = [settings.SIGN_IN_SCOPE]
        return True

    def is_within_original_scope(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def save_authorization_code(self, client_id: str, code: Json, request: Any, *args: Any, **kwargs: Any) -> None:
        request.nonce = request.claims = None  # They are OpenID Connect's, and would be stored unchecked.
        with transaction.atomic():
            sign_ins.begin(
                request.user,
                request.agent,
                client_id=client_id,
                client_name=client_name(request.client),
                redirect_uri=request.redirect_uri,
                code=code["code"],
            )
            super().save_authorization_code(client_id, code, request)

    def validate_code(self, client_id: str, code: str, client: Any, request: Any, *args: Any, **kwargs: Any) -> bool:
        request.sign_in = _sign_ins.filter(code_digest=credentials.digest(code)).first()
        if request.sign_in is None or not sign_ins.is_usable(request.sign_in):
            return False
        return bool(super().validate_code(client_id, code, client, request))

    def validate_refresh_token(self, refresh_token: str, client: Any, request: Any, *args: Any, **kwargs: Any) -> bool:
        """Accept the newest refresh token of a usable sign-in. An older one was copied, and ends the sign-in."""
        token = RefreshToken.objects.filter(
            token_checksum=credentials.digest(refresh_token), application=client
        ).first()
        request.sign_in = token and _sign_ins.filter(token_family=token.token_family).first()
        if request.sign_in is None:
            return False
        if token.revoked:
            if token.revoked < timezone.now() - REUSE_TOLERATED_FOR:
                sign_ins.end(request.sign_in, "token_reused")
            return False
        if not sign_ins.is_usable(request.sign_in):
            return False
        request.user, request.refresh_token_instance = token.user, token
        return True

    def get_original_scopes(self, refresh_token: str, request: Any, *args: Any, **kwargs: Any) -> list[str]:
        return [settings.SIGN_IN_SCOPE]

    def save_bearer_token(self, token: Json, request: Any, *args: Any, **kwargs: Any) -> None:
        """Store new tokens for a sign-in. Of two requests with one code or refresh token, only the first gets any."""
        sign_in, now = request.sign_in, timezone.now()
        is_first = request.grant_type == "authorization_code"
        token["scope"] = settings.SIGN_IN_SCOPE
        with transaction.atomic():
            family = SignIn.objects.select_for_update().get(pk=sign_in.pk).token_family
            if is_first:
                request.refresh_token_instance, is_spent = None, family is not None
            else:
                is_spent = not RefreshToken.objects.filter(pk=request.refresh_token_instance.pk, revoked=None).exists()
            if is_spent:
                raise InvalidGrantError(request=request)
            super().save_bearer_token(token, request)
            if is_first:
                family = RefreshToken.objects.get(
                    token_checksum=credentials.digest(token["refresh_token"])
                ).token_family
                Credential.objects.filter(id=sign_in.pk).update(expires_at=None)
            SignIn.objects.filter(pk=sign_in.pk).update(token_family=family, refreshed_at=now)
            ClientRegistration.objects.filter(client_id=sign_in.client_id).update(used_at=now)

    def revoke_token(self, token: str, token_type_hint: str, request: Any, *args: Any, **kwargs: Any) -> None:
        """End the sign-in that an access token or a refresh token of this client belongs to."""
        is_access_token = token.startswith(credentials.ACCESS_TOKEN_PREFIX)
        column = "access_token__token_checksum" if is_access_token else "token_checksum"
        found = RefreshToken.objects.filter(application=request.client, **{column: credentials.digest(token)})
        if sign_in := _sign_ins.filter(token_family__in=found.values("token_family")).first():
            sign_ins.end(sign_in, "signed_out")
