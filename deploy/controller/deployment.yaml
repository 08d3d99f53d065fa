apiVersion: apps/v1
kind: Deployment
metadata:
  name: runyard-controller
  namespace: runyard-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: runyard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: runyard-controller}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: runyard-controller
      securityContext:
        # The image names its user, so that OpenShift may choose another.
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: runyard-controller}
      containers:
        - name: controller
          image: runyard
          args:
            - controller
            - --listen=0.0.0.0:8080
            # A container that is restarted then has its lease back at once.
            - --identity=$(POD_NAME)
            # As many as a batch Job allows when it does not say.
            - --restarts=6
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
          ports:
            - {name: http, containerPort: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 3
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
