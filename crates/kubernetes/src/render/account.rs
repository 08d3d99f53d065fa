//! The service account under which a run's pods act, and the rights that it is given.

use std::collections::BTreeSet;

use futures_util::future::join;
use k8s_openapi::api::core::v1::ServiceAccount;
use runyard_backend::{Error, Result};
use serde_json::{Value, json};

use crate::api::cluster::{ApiError, Cluster};

const RBAC: &str = "rbac.authorization.k8s.io";
/// Every pod that names no other has it, so it is given nothing.
pub const SHARED: &str = "default";

pub struct AccountObjects {
    /// None if all pods name an account that is there already.
    pub account: Option<Value>,
    pub role: Value,
    pub binding: Value,
}

impl AccountObjects {
    /// Gives the pods that name no account one called `name`. `object` makes an object of that name from its API
    /// version, its kind and its body.
    pub fn new<'a>(
        name: &str,
        rules: Value,
        pods: impl IntoIterator<Item = &'a mut Value>,
        object: impl Fn(&str, &str, Value) -> Value,
    ) -> Self {
        let mut accounts = BTreeSet::new();
        for spec in pods.into_iter().filter_map(|pod| pod["spec"].as_object_mut()) {
            // Kubernetes still takes the field's old name.
            let named = ["serviceAccountName", "serviceAccount"].map(|key| spec.remove(key));
            let named =
                named.iter().flatten().filter_map(Value::as_str).find(|name| !["", SHARED].contains(name));
            let account = named.unwrap_or(name).to_owned();
            spec.insert("serviceAccountName".to_owned(), account.as_str().into());
            accounts.insert(account);
        }
        let subjects =
            Vec::from_iter(accounts.iter().map(|name| json!({"kind": "ServiceAccount", "name": name})));
        let binding =
            json!({"roleRef": {"apiGroup": RBAC, "kind": "Role", "name": name}, "subjects": subjects});
        Self {
            account: accounts.contains(name).then(|| object("v1", "ServiceAccount", json!({}))),
            role: object(&format!("{RBAC}/v1"), "Role", json!({"rules": rules})),
            binding: object(&format!("{RBAC}/v1"), "RoleBinding", binding),
        }
    }

    pub fn objects(&self) -> impl Iterator<Item = &Value> {
        self.account.iter().chain([&self.role, &self.binding])
    }

    /// Makes those of the objects that are missing, each as `adopt` returns it.
    pub async fn grant(&self, cluster: &Cluster, adopt: impl Fn(&Value) -> Value) -> Result<()> {
        let account = async {
            let Some(mut account) = self.account.as_ref().map(&adopt) else { return Ok(()) };
            // Administrators put a registry's login there.
            let shared = cluster.get::<ServiceAccount>(SHARED).await?;
            account["imagePullSecrets"] = json!(shared.and_then(|shared| shared.image_pull_secrets));
            cluster.ensure(&account).await.map(drop)
        };
        let rights = async {
            cluster.ensure(&adopt(&self.role)).await?;
            cluster.ensure(&adopt(&self.binding)).await.map(drop)
        };
        let is_forbidden = |error: &ApiError| error.code == Some(403) && error.message.contains(" cannot ");
        let (account, rights) = join(account, rights).await;
        match account.and(rights) {
            // An administrator has then given the account its rights. If not, the agents say so.
            Err(error) if is_forbidden(&error) && self.account.is_none() => Ok(()),
            Err(error) if is_forbidden(&error) => Err(Error::backend_with_help(
                format!("Kubernetes refused: {}", error.message),
                "ask for the Role in runyard's deploy/kubernetes/role.yaml, or for the account in \
                 deploy/kubernetes/account.yaml, which you then name with `-o service_account=runyard`",
            )),
            granted => Ok(granted?),
        }
    }
}
