//! Whether the cluster answers, and lets this user do all that runs need.

use futures_util::future::try_join_all;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec,
};
use k8s_openapi::apimachinery::pkg::version::Info;
use kube::Api;
use kube::api::PostParams;
use runyard_backend::{Health, Result};
use runyard_core::job::Options;
use runyard_host::Environment;

use crate::api::cluster::{ApiResult, Cluster, ClusterAddress, ask};
use crate::options::KubernetesOptions;
use crate::render::account;

/// Groups, resources and verbs, as in `deploy/kubernetes/role.yaml`.
const RIGHTS: [(&str, &str, &str); 14] = [
    ("batch", "jobs", "create get list patch deletecollection"),
    ("", "configmaps", "create get list watch patch delete deletecollection"),
    ("", "pods", "create get list watch delete deletecollection"),
    ("", "pods/log", "get"),
    ("", "pods/attach", "create get"),
    ("", "pods/exec", "create get"),
    ("", "pods/portforward", "create get"),
    ("", "secrets", "create"),
    ("", "services", "create"),
    ("", "events", "list"),
    ("", "persistentvolumeclaims", "get"),
    ("", "serviceaccounts", "create get"),
    ("rbac.authorization.k8s.io", "roles", "create"),
    ("rbac.authorization.k8s.io", "rolebindings", "create"),
];
/// A user who names an account that an administrator has prepared needs no right to these.
const FOR_ACCOUNTS: [&str; 3] = ["serviceaccounts", "roles", "rolebindings"];

/// Before it, `backoffLimitPerIndex` and `podReplacementPolicy` are off by default.
const OLDEST_MINOR: u32 = 29;

pub async fn examine(options: &Options, environment: &Environment) -> Result<Health> {
    let cluster = Cluster::connect(&ClusterAddress::of(options), environment).await?;
    let Info { git_version: version, minor, .. } = ask(cluster.client.apiserver_version()).await?;
    let context = cluster.context.as_ref().map_or("from within".to_owned(), |name| format!("context {name}"));
    let found = format!("Kubernetes {version}, {context}, namespace {}", cluster.namespace);
    if minor.trim_end_matches('+').parse().is_ok_and(|minor: u32| minor < OLDEST_MINOR) {
        return Ok(Health::unusable(
            found,
            format!("runyard's Jobs need Kubernetes 1.{OLDEST_MINOR} or later"),
        ));
    }
    let has_account =
        KubernetesOptions::of(options).service_account.is_some_and(|name| name != account::SHARED);
    let rights = RIGHTS
        .iter()
        .filter(|(_, resource, _)| !(has_account && FOR_ACCOUNTS.contains(resource)))
        .flat_map(|(group, resource, verbs)| verbs.split(' ').map(move |verb| (*group, *resource, verb)));
    let lacking = try_join_all(rights.map(|right| lacks(&cluster, right))).await?;
    let lacking: Vec<String> = lacking.into_iter().flatten().collect();
    if lacking.is_empty() {
        return Ok(Health::usable(found));
    }
    let help = if lacking.iter().all(|right| FOR_ACCOUNTS.iter().any(|resource| right.ends_with(resource))) {
        "ask for the account in runyard's deploy/kubernetes/account.yaml, and name it with `-o service_account=runyard`"
    } else {
        "ask for the Role in runyard's deploy/kubernetes/role.yaml, or choose another `-o namespace=NAME`"
    };
    Ok(Health::unusable(format!("{found}; you may not: {}", lacking.join(", ")), help))
}

async fn lacks(cluster: &Cluster, (group, resource, verb): (&str, &str, &str)) -> ApiResult<Option<String>> {
    let mut parts = resource.split('/').map(str::to_owned);
    let attributes = ResourceAttributes {
        namespace: Some(cluster.namespace.clone()),
        group: Some(group.to_owned()),
        resource: parts.next(),
        subresource: parts.next(),
        verb: Some(verb.to_owned()),
        ..ResourceAttributes::default()
    };
    let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(attributes), ..Default::default() };
    let question = SelfSubjectAccessReview { spec, ..Default::default() };
    let answer = ask(Api::all(cluster.client.clone()).create(&PostParams::default(), &question)).await?;
    Ok((!answer.status.is_some_and(|status| status.allowed)).then(|| format!("{verb} {resource}")))
}
