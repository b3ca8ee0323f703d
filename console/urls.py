from django.urls import include, path

from console import metrics

urlpatterns = [
    path("api/", include("console.api")),
    path("metrics", metrics.scrape),
    path("", include("console.views")),
]
