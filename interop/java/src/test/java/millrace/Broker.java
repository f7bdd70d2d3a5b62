package millrace;

import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import java.util.regex.Pattern;

/** The real broker, which MILLRACE names, on ports of loopback that the system picks. */
final class Broker {
  static final Duration TIMEOUT = Duration.ofSeconds(40);
  static final ObjectMapper JSON = new ObjectMapper();
  private static final HttpClient HTTP =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

  private final Process process;
  private final Path log;

  Broker(Path folder, String... settings) throws IOException {
    var all = new ArrayList<>(List.of(settings));
    all.addAll(List.of("eventmesh.http.port=0", "eventmesh.admin.port=0", "eventmesh.grpc.port=0"));
    all.addAll(List.of("millrace.shards=2", "millrace.webhook.allow=127.0.0.1"));
    all.add("millrace.webhook.retry.interval=50ms");
    var command = new ArrayList<>(List.of(System.getenv("MILLRACE")));
    all.forEach(setting -> command.add("-D" + setting));
    log = folder.resolve("log");
    var builder = new ProcessBuilder(command).directory(folder.toFile());
    builder.environment().clear();
    process = builder.redirectErrorStream(true).redirectOutput(log.toFile()).start();
  }

  static void eventually(String what, Callable<Boolean> holds) throws Exception {
    var deadline = Instant.now().plus(TIMEOUT);
    while (!holds.call()) {
      assertTrue(Instant.now().isBefore(deadline), "gave up waiting until " + what);
      Thread.sleep(20);
    }
  }

  int port(String listener) throws Exception {
    return portAfter("listener=" + listener);
  }

  /** The port of the address that follows this pattern in the log. */
  int portAfter(String pattern) throws Exception {
    eventually(
        "it is ready", () -> Files.readString(log).contains(" ready ") || !process.isAlive());
    var said = Files.readString(log);
    var found = Pattern.compile(pattern + " address=\\S+:(\\d+)").matcher(said);
    assertTrue(found.find(), said);
    return Integer.parseInt(found.group(1));
  }

  String post(String target, String body, String... headers) throws Exception {
    var request = request("traffic", target).POST(HttpRequest.BodyPublishers.ofString(body));
    return send(headers.length == 0 ? request : request.headers(headers));
  }

  /** Publishes as a client that is not EventMesh's does. */
  void publish(String topic, List<String> events) throws Exception {
    post("/events/publish-batch?topic=" + topic, "[" + String.join(",", events) + "]");
  }

  JsonNode subscriptions() throws Exception {
    return JSON.readTree(send(request("admin", "/admin/subscriptions")));
  }

  /** How many events the subscriptions have not settled. */
  long lag() throws Exception {
    return subscriptions().findValues("lag").stream().mapToLong(JsonNode::asLong).sum();
  }

  long metric(String name) throws Exception {
    var all = send(request("admin", "/metrics"));
    var found = Pattern.compile("(?m)^" + name + " (\\d+)$").matcher(all);
    assertTrue(found.find(), name);
    return Long.parseLong(found.group(1));
  }

  void stop() throws InterruptedException {
    process.destroyForcibly().waitFor();
  }

  private HttpRequest.Builder request(String listener, String target) throws Exception {
    var uri = URI.create("http://127.0.0.1:" + port(listener) + target);
    return HttpRequest.newBuilder(uri).timeout(TIMEOUT);
  }

  private static String send(HttpRequest.Builder request) throws Exception {
    var answer = HTTP.send(request.build(), BodyHandlers.ofString());
    assertTrue(answer.statusCode() < 300, answer.body());
    return answer.body();
  }
}
