apiVersion: apps/v1
kind: Deployment
metadata:
  name: rollout-exporter
spec:
  # The index has one writer, so the old pod must stop before the new one starts.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels: &pod
      app.kubernetes.io/name: rollout-exporter
  template:
    metadata:
      labels: *pod
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: $user
        runAsGroup: $group
        # Makes the index writable. It does not touch the dumps, whose claim is read-only.
        fsGroup: $group
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: exporter
          image: $image
          args:
            - serve
            - /dumps
            - --state-dir=/var/lib/rollout-exporter
            - --web.listen-address=0.0.0.0:27519
            - --web.external-url
            - $exporter_url
          env:
            - name: ROLLOUT_EXPORTER_TOKEN
              valueFrom:
                secretKeyRef:
                  name: rollout-exporter
                  key: token
          ports:
            - name: http
              containerPort: 27519
          # Not /-/ready: the pages and metrics are of use while a backlog is still being read.
          readinessProbe: &probe
            httpGet:
              path: /-/healthy
              port: http
            timeoutSeconds: 5
          livenessProbe:
            <<: *probe
            failureThreshold: 12
          resources:
            requests:
              cpu: 250m
              memory: 512Mi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: index
              mountPath: /var/lib/rollout-exporter
            - name: dumps
              mountPath: /dumps
              readOnly: true
      volumes:
        - name: index
          persistentVolumeClaim:
            claimName: rollout-exporter-index
        - name: dumps
          persistentVolumeClaim:
            claimName: $claim
            readOnly: true
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: rollout-exporter-index
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 20Gi
---
apiVersion: v1
kind: Service
metadata:
  name: rollout-exporter
spec:
  selector:
    app.kubernetes.io/name: rollout-exporter
  ports:
    - name: http
      port: 27519
      targetPort: http
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: rollout-exporter
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rollout-exporter
  endpoints:
    - port: http
      interval: 15s
      # A new pod must be the same exporter to the rules, or each restart would page again.
      relabelings:
        - targetLabel: instance
          replacement: $instance
        - action: labeldrop
          regex: pod|container|endpoint
