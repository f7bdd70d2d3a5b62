package millrace;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertInstanceOf;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.fasterxml.jackson.databind.exc.InvalidDefinitionException;
import io.cloudevents.CloudEvent;
import io.cloudevents.core.builder.CloudEventBuilder;
import java.net.URLEncoder;
import java.util.List;
import java.util.concurrent.FutureTask;
import org.apache.eventmesh.client.http.conf.EventMeshHttpClientConfig;
import org.apache.eventmesh.client.http.consumer.EventMeshHttpConsumer;
import org.apache.eventmesh.client.http.producer.EventMeshHttpProducer;
import org.apache.eventmesh.common.EventMeshMessage;
import org.apache.eventmesh.common.exception.EventMeshException;
import org.apache.eventmesh.common.protocol.http.body.message.SendMessageResponseBody.ReplyMessage;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/** Over HTTP, the SDK has no batch, and no call to reply. */
class HttpTest extends SdkTestBase {
  private EventMeshHttpClientConfig config() throws Exception {
    var builder = EventMeshHttpClientConfig.builder().userName(USER).password(PASSWORD);
    builder.consumerGroup("hooks").env("e").idc("i").ip("127.0.0.1").pid("1").sys("s");
    return builder.liteEventMeshAddr("127.0.0.1:" + broker.port("traffic")).build();
  }

  private EventMeshHttpProducer producer() throws Exception {
    var producer = new EventMeshHttpProducer(config());
    started.push(producer);
    return producer;
  }

  private EventMeshHttpConsumer subscribe(Receiver receiver) throws Exception {
    var consumer = new EventMeshHttpConsumer(config());
    started.push(consumer);
    consumer.subscribe(ITEMS, receiver.url());
    return consumer;
  }

  private void publish(Object message) throws Exception {
    if (message instanceof CloudEvent event) {
      producer().publish(event);
    } else {
      producer().publish((EventMeshMessage) message);
    }
  }

  @ParameterizedTest
  @EnumSource
  void aPublishReachesAWebhookThatCanAskForARetry(Kind kind) throws Exception {
    start();
    var receiver = receiver(2);
    var consumer = subscribe(receiver);
    publish(kind.of(TOPIC, "a&b=é"));
    assertEquals("a&b=é", kind.wordInPush(receiver.next()));
    assertEquals("a&b=é", kind.wordInPush(receiver.next()));
    Broker.eventually("it is acked", () -> broker.lag() == 0);
    consumer.unsubscribe(List.of(TOPIC), receiver.url());
    assertEquals(0, broker.metric("millrace_subscriptions"));
  }

  @ParameterizedTest
  @EnumSource
  void eventsCrossBetweenHttpAndGrpc(Kind kind) throws Exception {
    start();
    var messages = stream(kind);
    var receiver = receiver();
    subscribe(receiver);
    publish(kind.of(TOPIC, "http"));
    grpcProducer().publish(kind.of(TOPIC, "grpc"));
    for (var word : List.of("http", "grpc")) {
      assertEquals(word, kind.wordIn(next(messages)));
      assertEquals(word, kind.wordInPush(receiver.next()));
    }
  }

  @Test
  void anEventOfAnotherClientArrivesWhole() throws Exception {
    start();
    var receiver = receiver();
    subscribe(receiver);
    broker.publish(TOPIC, List.of(event("hi", "")));
    assertEquals("hi", Kind.CLOUD_EVENT.wordInPush(receiver.next()));
  }

  @Test
  void aLoginInAnEventIsRemoved() throws Exception {
    start();
    var receiver = receiver();
    subscribe(receiver);
    var builder = CloudEventBuilder.from((CloudEvent) Kind.CLOUD_EVENT.of(TOPIC, "hi"));
    publish(builder.withExtension("username", USER).withExtension("token", PASSWORD).build());
    var body = receiver.next().body();
    assertFalse(body.contains(USER) || body.contains(PASSWORD), body);
  }

  /** The SDK throws in any case, since Jackson cannot construct its class for a reply. */
  private Throwable request(Object message) throws Exception {
    var producer = producer();
    Throwable cause =
        assertThrows(
            EventMeshException.class,
            () -> {
              if (message instanceof CloudEvent event) {
                producer.request(event, TIMEOUT_MS);
              } else {
                producer.request((EventMeshMessage) message, TIMEOUT_MS);
              }
            });
    while (cause.getCause() != null) {
      cause = cause.getCause();
    }
    return cause;
  }

  @ParameterizedTest
  @EnumSource
  void aRequestIsAnsweredThoughTheSdkCannotReadTheReply(Kind kind) throws Exception {
    start();
    var receiver = receiver();
    subscribe(receiver);
    var outcome = new FutureTask<>(() -> request(kind.of(TOPIC, "ping")));
    new Thread(outcome).start();
    var push = receiver.next();
    assertEquals("ping", kind.wordInPush(push));
    var fields = URLEncoder.encode(push.form().get("extFields"), UTF_8);
    broker.post("/", "origtopic=orders&content=pong&extFields=" + fields, "code", "301");

    var failure = assertInstanceOf(InvalidDefinitionException.class, outcome.get());
    assertEquals(ReplyMessage.class, failure.getType().getRawClass());
    var reply =
        Broker.JSON.readTree((String) failure.getLocation().contentReference().getRawContent());
    assertEquals("pong", reply.get("body").asText());
  }

  @Test
  void aRequestWithoutAReplyGetsItsRetCode() throws Exception {
    start();
    var failure = request(((EventMeshMessage) Kind.MESSAGE.of(TOPIC, "ping")).addProp("ttl", "1"));
    assertTrue(failure.getMessage().startsWith("errorCode: 4,"), failure.getMessage());
  }
}
