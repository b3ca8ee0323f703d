"""Log in and out."""

from django.contrib.auth import views
from django.urls import path

from console.views.frame import OPEN, page

urlpatterns = [
    path("login", page(OPEN, "GET", "POST")(views.LoginView.as_view(template_name="login.html"))),
    path("logout", page(OPEN, "POST")(views.LogoutView.as_view(next_page="/login"))),
]
