// Runs a GPU job from Java, prints its output, and exits with its code. It needs RabbitMQ's Java
// client and Gson. On Debian, with librabbitmq-client-java and libgoogle-gson-java:
//
//   J=/usr/share/java
//   FAIRQ_AMQP=amqp://USER:PASSWORD@HOST \
//   java -cp $J/amqp-client.jar:$J/gson.jar:$J/slf4j-api.jar:$J/slf4j-nop.jar examples/Client.java [COMMAND]

import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.Gson;
import com.google.gson.JsonObject;
import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import com.rabbitmq.client.Delivery;
import java.util.Base64;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

public class Client {
    private static final Gson JSON = new Gson();

    private final String exchange = System.getenv().getOrDefault("FAIRQ_NAMESPACE", "fairq");
    private final String inbox = exchange + ".reply." + UUID.randomUUID();
    private final BlockingQueue<Delivery> answers = new LinkedBlockingQueue<>();
    private final Channel channel;
    private final String login;

    Client(Connection connection, String login) throws Exception {
        this.login = login;
        channel = connection.createChannel();
        channel.queueDeclare(inbox, false, true, true, null);
        channel.basicConsume(inbox, true, (tag, delivery) -> answers.add(delivery), tag -> {});
    }

    /** Publishes to "submit" or "request", and gives the answer. */
    JsonObject send(String routingKey, Map<String, Object> message) throws Exception {
        String call = UUID.randomUUID().toString();
        var properties = new AMQP.BasicProperties.Builder()
                .replyTo(inbox).correlationId(call).messageId(call).userId(login).deliveryMode(2).build();
        channel.basicPublish(exchange, routingKey, properties, JSON.toJson(message).getBytes(UTF_8));
        var delivery = answers.take();
        while (!call.equals(delivery.getProperties().getCorrelationId())) {
            delivery = answers.take();
        }
        JsonObject answer = JSON.fromJson(new String(delivery.getBody(), UTF_8), JsonObject.class);
        if (!answer.get("ok").getAsBoolean()) {
            throw new IllegalStateException(answer.getAsJsonObject("error").get("message").getAsString());
        }
        return answer;
    }

    int run(String command) throws Exception {
        long id = send("submit", Map.of("command", command, "gpus", 1)).get("id").getAsLong();
        JsonObject job = send("request", Map.of("op", "wait", "job", id)).getAsJsonObject("job");
        for (String stream : new String[] {"stdout", "stderr"}) {
            long offset = 0;
            byte[] bytes;
            do {
                JsonObject log = send("request", Map.of("op", "logs", "job", id, "stream", stream, "offset", offset));
                bytes = Base64.getDecoder().decode(log.get("base64").getAsString());
                (stream.equals("stdout") ? System.out : System.err).write(bytes);
                offset = log.get("next_offset").getAsLong();
            } while (bytes.length > 0);
        }
        if (job.get("state").getAsString().equals("succeeded")) {
            return 0;
        }
        var code = job.getAsJsonArray("tasks").get(0).getAsJsonObject().get("exit_code");
        return code.isJsonNull() || code.getAsInt() == 0 ? 1 : code.getAsInt();
    }

    public static void main(String[] args) throws Exception {
        var factory = new ConnectionFactory();
        factory.setUri(System.getenv("FAIRQ_AMQP"));
        int code;
        try (Connection connection = factory.newConnection()) {
            String command = args.length > 0 ? args[0] : "echo $FAIRQ_WORKER has card $FAIRQ_GPU_UUIDS";
            code = new Client(connection, factory.getUsername()).run(command);
        }
        System.exit(code);
    }
}
